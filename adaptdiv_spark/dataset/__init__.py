"""From the tables of the config to checked blocks of users and a catalogue."""
