"""Read files, frames and arrays: `infer_schema` types the columns, and `encode` converts the rows to arrays."""
