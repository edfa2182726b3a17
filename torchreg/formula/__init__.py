"""R-style formulas, parsed into plain data. No part of a formula is ever evaluated as Python."""
