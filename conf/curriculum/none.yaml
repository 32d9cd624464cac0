# The configured mix, unchanged.
