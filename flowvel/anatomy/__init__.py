"""From image arrays to region signals: the fourth ventricle, the run's edge slices, partial volume and motion."""
