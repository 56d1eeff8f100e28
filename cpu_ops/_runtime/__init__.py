"""The C++ library, the settings, and what the system reports about its CPUs."""
