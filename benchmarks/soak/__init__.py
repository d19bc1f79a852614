"""A seeded soak: runs that suffer faults must end as unbroken ones do."""
