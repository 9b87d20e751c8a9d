//! The Corelane engine: polling cores, control thread and the corelane program.
