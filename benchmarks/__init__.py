"""Speed and memory, measured beside other brokers and the limits of the machine. See README.md here."""
