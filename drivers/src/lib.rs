//! Corelane's network transports.
