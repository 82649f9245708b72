"""Ray, which places processes on a cluster's nodes and holds nothing durable."""
