"""What each attention head reads of the cache, as a formula; and the states in terms of those."""
