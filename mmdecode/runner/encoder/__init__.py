"""Running a vision encoder more quickly than exactly, on a twin that leaves the model as it is."""
