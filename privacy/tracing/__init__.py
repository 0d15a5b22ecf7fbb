"""What makes an unchanged loop private: the tracer, and the probes and guards that test the loop."""
