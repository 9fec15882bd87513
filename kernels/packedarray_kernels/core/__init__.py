"""What every back end shares: views, the emulation, expressions and the device interface. It needs no compiler."""
