"""Format a `FitResult` as a terminal summary, plots and an HTML page. Nothing here fits a model or reads rows."""
