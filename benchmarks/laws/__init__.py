"""Laws that every estimate of the peak model obeys, tried on seeded runs."""
