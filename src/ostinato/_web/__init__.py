"""The builds for browsers. `player` is their JavaScript, and `service` is what runs in Pyodide."""
