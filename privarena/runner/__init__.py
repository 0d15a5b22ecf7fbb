"""From a config to a stored result: jobs, their identity, the store, launchers and tuning."""
