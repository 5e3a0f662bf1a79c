"""What the tests share: references, models, the generator and the conformance cases."""
