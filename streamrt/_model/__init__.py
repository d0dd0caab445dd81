"""Plain data that every layer shares: dtypes, layouts, kernel specs, programs and errors."""
