"""Studies: a matrix of servers, each launched, measured and stopped."""
