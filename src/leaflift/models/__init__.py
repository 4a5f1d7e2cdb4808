"""One plain representation for single trees, forests and boosted trees."""
