"""Run folders: writing them, the gates that they must pass, and which one is current."""
