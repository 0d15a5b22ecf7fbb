"""What the tests share: models to try, and the slow, plain computations that they are compared with."""
