"""What runs behind the commands: signals, clients, servers, child processes, and the send and read loops."""
