"""What pins a run to its data and to the user's own model: digests of all that its id leaves out."""
