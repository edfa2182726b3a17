"""One reader for each file format and in-memory container, behind `sources.open_source`.

`open_source` returns a `Source`, which is one of two types:

- `MatrixSource` (matrix.py): a 2-D array of numbers, dense or sparse, in memory or on disk. It needs no parsing.
- `TableSource` (table.py): named columns of any dtype, read in `Batch`es from one `Table` for each file or frame.

Both have `names` (of the columns), `label` (the data's name in messages), `hint` (appended to a missing-column error),
`in_memory` and `warnings` (what was skipped; complete once all rows have been read).

To add a format, subclass `Table`, then register its suffixes in `files.FORMATS` and the class in `sources._open_table`.
"""
