//! A software model of an mlx5 NIC, loaded under libibverbs and libmlx5.
