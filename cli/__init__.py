"""The command line, a thin layer over the library. `main.py` lists the commands, and each is a file in commands/."""
