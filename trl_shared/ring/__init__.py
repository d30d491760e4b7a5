"""The ring of rows, on plain memory: its schema, appends, edits and reads."""
