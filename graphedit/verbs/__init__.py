"""One file for each verb: its public function, which checks the arguments and takes the steps.

It may import workflow/ and all below it. No verb imports another, except that demo converts.
"""
