"""The filters that consumers give: tags, and SQL conditions."""
