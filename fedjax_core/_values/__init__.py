"""The values that computations take and give, and their conversion to flat lists of leaves."""
