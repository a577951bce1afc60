"""Files to and from raw data. No module here knows the schema."""
