"""The three fields: a sparse voxel grid, NeRF and Neural Body."""
