"""Levelled machines: DAGs with one level for each position, which hold a function of every word in range."""
