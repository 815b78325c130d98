"""The records and requests that client and server share."""
