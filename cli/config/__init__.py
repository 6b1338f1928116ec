"""`--config`: reading a server's settings from a TOML file or from RocketMQ's broker.conf."""
