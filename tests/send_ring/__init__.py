"""The send ring, as `burstwire.SendRing` shows it."""
