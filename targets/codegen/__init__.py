"""From loops to source: one legalisation and one printer, for every dialect of C."""
