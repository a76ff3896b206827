"""Every operation in plain torch: the truth for the tests, and the path where there is no faster one."""
