"""The state changes that the API, the pages and the Python API share. Callers hold the project's lock."""
