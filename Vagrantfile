# Three Debian hosts with Docker, for inventories/vagrant. docs/hosts.md has the steps.
Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.synced_folder ".", "/vagrant", disabled: true

  %w[virtualbox libvirt].each do |name|
    config.vm.provider name do |provider|
      provider.memory = 2048
      provider.cpus = 2
    end
  end

  config.vm.provision "shell", inline: <<~SHELL
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq docker.io docker-compose
  SHELL

  (1..3).each do |number|
    config.vm.define "mq#{number}" do |host|
      host.vm.hostname = "mq#{number}"
      host.vm.network "private_network", ip: "192.168.56.#{10 + number}"
    end
  end
end
