"""Other programs' checkpoint formats, each read as a `StateReader` or written from one."""
