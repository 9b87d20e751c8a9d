//! Corelane's settings: TOML and environment variables to checked types.
