# Every step is applied, even a non-finite one.
