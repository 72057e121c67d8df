"""Running a decoder over a key/value cache. A runner sees only plain data."""
