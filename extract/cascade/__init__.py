"""The cascade: every word in range, exactly, without trying one. Each head is a transducer on the one before."""
