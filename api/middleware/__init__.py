"""What every request passes through: authentication, errors, metrics and logs."""
