"""For the authors of models: the contract that every model must pass, and data to test with."""
