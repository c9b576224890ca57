from vergence.bench.gpu.interpreter import install

install()
