"""Files become a token store; the store becomes planned, placed and packed steps."""
