"""Turns the user's files, datasets and generators into parsed records, which `data.store` tokenises.

Finding the inputs:

1. `settings`, `entries`: validate the `data.*` settings, and parse `data.sources` into `SourceEntry` objects.
2. `listing`: expands a path, glob or manifest into files.
3. `discovery`: assigns the inputs to sources, and excludes those that must not be trained on.

Reading them:

4. `inputs`: hashes and opens each input, and calls the user's generator and transform (see `user_code`).
5. `readers`: streams the records of each file format.
6. `fields`: determines a record's form, and the role of each of its fields.
7. `contents`, `chat`: validate the values, and build the content to tokenise.
8. `records`: combines steps 6 and 7 into an `Example`, with its rewards, columns and grouping key.
"""
