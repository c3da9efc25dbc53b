"""The steps of a job, from the tables of the config to a published run."""
