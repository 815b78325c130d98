"""What E2B's clients send to a sandbox: envd's protocol, the code interpreter's, and traffic to any other port."""
