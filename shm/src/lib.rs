//! Client library of the Corelane data-plane engine.
